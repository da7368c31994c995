"""Turns an `image` into unpacked layers, in a store that all of a user's sessions share."""
