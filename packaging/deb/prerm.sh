#!/bin/sh
# Stopping the agent restores every process that it optimized.
set -e

if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    systemctl disable --now reopt-agent.service || true
fi
