#!/bin/sh
# Answers with the total price of the order that is posted to it.
printf 'Content-Type: text/plain\r\n\r\n'
jq 'map(.price) | add'
