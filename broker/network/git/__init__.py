"""Holds git's fetches and pushes to the policy's git rules, over SSH and over HTTP.

Every sandbox imports `ssh_variables`, so this package imports nothing by itself.
"""
