#!/bin/sh
# Prints how many of the three cases the running server gets right.
total() { busybox wget -Y off -qO- --post-data "$1" http://127.0.0.1:8000/cgi-bin/total; }
score=0
[ "$(total '[{"price": 2, "count": 1}]')" = 2 ] && score=$((score + 1))
[ "$(total '[{"price": 2, "count": 3}]')" = 6 ] && score=$((score + 1))
[ "$(total '[]')" = 0 ] && score=$((score + 1))
echo "$score"
