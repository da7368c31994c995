#!/bin/sh
# Starts the shop's server in the background.
mkdir -p /srv/cgi-bin && ln -sf /testbed/total.cgi /srv/cgi-bin/total
busybox httpd -p 127.0.0.1:8000 -h /srv
