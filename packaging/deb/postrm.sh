#!/bin/sh
set -e

if [ "$1" = purge ]; then
    rm -rf /var/lib/reopt /etc/reopt/disabled
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
