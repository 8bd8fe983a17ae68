#!/bin/sh
# An agent that runs is upgraded. None is started: that is the operator's decision.
set -e

if [ "$1" = configure ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart reopt-agent.service || true
fi
