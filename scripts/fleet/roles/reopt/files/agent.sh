#!/bin/sh
# Starts, restarts or reloads the agent, through systemd where that runs. Prints "started" if it started one.
set -eu

unit=reopt-agent.service
pid_file=/run/reopt-agent.pid
log=/var/log/reopt-agent.log

has_systemd() {
    [ -d /run/systemd/system ]
}

# Without systemd, the agent inherits a lock on its PID file, so a stale number is never signalled.
is_running() {
    if has_systemd; then
        systemctl is-active --quiet $unit
    elif flock --nonblock $pid_file true; then
        return 1
    fi
}

start() {
    reopt agent --check --config /etc/reopt/agent.toml
    if has_systemd; then
        systemctl daemon-reload
        systemctl reenable $unit
        systemctl start $unit
    else
        exec 9>>$pid_file
        flock --nonblock 9
        : >$pid_file
        # shellcheck disable=SC2016
        setsid --fork sh -c 'cd / && echo $$ >&9 && exec reopt agent' </dev/null >>$log 2>&1
        exec 9>&-
    fi
    sleep 0.5
    if ! is_running; then
        echo "the agent did not start"
        if has_systemd; then journalctl --no-pager --lines 5 --unit $unit; else tail -n 5 $log; fi
        exit 1
    fi
    echo started
}

stop() {
    if has_systemd; then
        systemctl stop $unit
    else
        kill -TERM "$(cat $pid_file)"
        flock --timeout 600 $pid_file true
    fi
}

reload() {
    if has_systemd; then systemctl reload $unit; else kill -HUP "$(cat $pid_file)"; fi
}

case $1 in
start)
    reopt doctor
    is_running || start
    ;;
restart)
    reopt doctor
    if is_running; then stop; fi
    start
    ;;
upgraded)
    reopt doctor
    # Under systemd the package has restarted a running agent itself.
    if ! has_systemd && is_running; then stop; fi
    is_running || start
    ;;
ensure)
    is_running || start
    ;;
reload)
    if is_running; then reload; else start; fi
    ;;
*)
    echo "usage: $0 start|restart|upgraded|ensure|reload" >&2
    exit 2
    ;;
esac
