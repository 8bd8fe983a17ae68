#!/bin/bash
# Usage: run.sh SERVICE STATIC DEB NEWER_DEB RPM SHELL_RPM APPARMOR_PARSER
# Takes the packages through their whole life, with the playbooks. It is for the VM of `cargo xtask dist --vm`, where
# systemd is the first process. SERVICE is a busy program that ends if it gets a wrong result.
set -Eeuo pipefail
shopt -s inherit_errexit
[ -d /.vm ] || { echo "run.sh changes the machine, so it runs only in the VM" >&2 && exit 2; }

here=$(dirname "$(realpath "$0")")
service=$1 static=$2 deb=$3 newer_deb=$4 rpm=$5 shell_rpm=$6 apparmor_parser=$7
user=4242
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LC_ALL=C.UTF-8

failed() {
    journalctl --no-pager --output=short-monotonic --lines=30 --unit=reopt-agent --unit=shop >&2
    echo "run.sh: line $1 failed: $2" >&2
}
trap 'failed $LINENO "$BASH_COMMAND"' ERR

await() {
    local deadline=$((SECONDS + 240))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || { echo "run.sh: waited in vain for: $*" >&2 && return 1; }
        sleep 1
    done
}

play() {
    (cd "$here/../../scripts/fleet" && ANSIBLE_PIPELINING=1 ANSIBLE_NOCOLOR=1 ansible-playbook --connection=local \
        -i guest, -e ansible_python_interpreter=/usr/bin/python3 "$@") </dev/null 2>&1 | cat >/run/play.log ||
        { cat /run/play.log && return 1; }
}

pid_of() { systemctl show --value --property=MainPID "$1"; }
as_user() { setpriv --reuid=$user --regid=$user --clear-groups env XDG_RUNTIME_DIR=/run/user/$user "$@"; }
code_is() { [ "$("$here/code-state.sh" "$2")" = "$1" ]; }
# That of the agent which runs now.
agent_log() { journalctl --output=cat "_PID=$(pid_of reopt-agent)" _SYSTEMD_UNIT=reopt-agent.service; }
has_logged() { agent_log | grep -E "$1" >/dev/null; }
is_optimized() { has_logged "\"event\":\"optimized\".*\"pid\":$shop," && code_is patched "$shop"; }
agent_is_not() { [ "$(pid_of reopt-agent)" != "$1" ] && systemctl is-active --quiet reopt-agent; }

agent_runs() {
    systemctl is-active --quiet reopt-agent
    systemctl is-enabled --quiet reopt-agent
    cmp "/proc/$(pid_of reopt-agent)/exe" "$1"
}

# Each time the agent stops, the state of the service's code is noted before another can start.
note_stops() {
    mkdir -p /run/systemd/system/reopt-agent.service.d
    printf '[Service]\nExecStopPost=/bin/sh -c "%s %s >>/run/stops"\n' "$here/code-state.sh" "$shop" \
        >/run/systemd/system/reopt-agent.service.d/stops.conf
    : >/run/stops
    systemctl daemon-reload
}

nothing_is_left() {
    code_is original "$shop"
    [ "$(pid_of reopt-agent)" = 0 ]
    [ -z "$(find /usr/bin/reopt /etc/systemd/system/*.wants/reopt* -prune 2>/dev/null || true)" ]
}

start_services() {
    install -m 755 "$service" /usr/local/bin/shop
    mkfifo -m 666 /run/shop-input
    exec 3<>/run/shop-input
    cp "$here/shop.service" /etc/systemd/system/
    systemctl enable --now shop.service
    shop=$(pid_of shop)
    grep -E '^Seccomp:\s+2' "/proc/$shop/status"

    useradd --uid $user --no-log-init namesake
    mkdir -p /etc/systemd/user
    printf '%s\n' '[Service]' Type=exec ExecStart=/usr/local/bin/shop StandardInput=file:/run/shop-input \
        >/etc/systemd/user/shop.service
    systemctl start user@$user.service
    as_user systemctl --user start shop.service
    namesake=$(as_user systemctl --user show --value --property=MainPID shop)
    grep "/user@$user.service/.*/shop.service$" "/proc/$namesake/cgroup"
    # It must be busy enough to be worth optimizing, and leave the rest its CPU.
    systemctl set-property user@$user.service CPUQuota=5%
}

advice_names_what_debians_kernel_and_apparmor_deny() {
    local said
    said=$(setpriv --bounding-set=-all,+perfmon "$static" doctor -p "$shop" || true)
    grep 'CAP_SYS_ADMIN, or lower kernel.perf_event_paranoid from 3' <<<"$said"
    said=$(setpriv --bounding-set=-all,+sys_admin "$static" doctor -p "$shop" || true)
    grep 'perf events work' <<<"$said"

    echo 'profile strict flags=(attach_disconnected) { file, capability, network, signal, deny ptrace, }' |
        "$apparmor_parser" --replace --skip-cache --config-file=/dev/null
    said=$(echo 'exec strict' >/proc/self/attr/apparmor/exec && exec "$static" attach -p "$shop" --keep 2>&1) && false
    grep 'reopt is confined by AppArmor, as strict (enforce)' <<<"$said"
    code_is original "$shop"
}

the_playbook_installs_the_deb() {
    play install.yml -e "reopt_package=$deb"
    agent_runs "$static"
    code_is original "$shop"
}

a_rollout_optimizes_the_hardened_unit_by_its_alias() {
    play rollout.yml -e "reopt_config=$here/agent.toml" -e reopt_soak_seconds=2 -e reopt_timeout_seconds=600
    grep 'healthy, with' /run/play.log
    await is_optimized
    [ "$(reopt agent --check | awk '$2 == "shop" { print $1 }')" = "$shop" ]
}

the_unit_restarts_warm() {
    await compgen -G '/var/lib/reopt/*.code'
    systemctl restart shop
    shop=$(pid_of shop)
    await has_logged "\"event\":\"optimized\".*from the store.*\"pid\":$shop,"
    agent_log | grep "\"pid\":$shop,\"name\":\"shop\"" | sed -n 1p | grep "started with"
    await is_optimized
}

a_reload_reports_a_mistake_and_a_killed_agent_comes_back() {
    local agent
    agent=$(pid_of reopt-agent)
    echo mistake >>/etc/reopt/agent.toml
    if systemctl reload reopt-agent; then false; fi
    cp "$here/agent.toml" /etc/reopt/
    systemctl reload reopt-agent
    [ "$(pid_of reopt-agent)" = "$agent" ]
    systemctl kill --kill-whom=main --signal=KILL reopt-agent
    await agent_is_not "$agent"
    await is_optimized
}

an_upgrade_restores_once_and_optimizes_again() {
    note_stops
    play install.yml -e "reopt_package=$newer_deb"
    [ "$(dpkg-query --show --showformat "\${Version}" reopt)" = "$(dpkg-deb --field "$newer_deb" Version)" ]
    [ "$(cat /run/stops)" = original ]
    agent_runs /usr/bin/reopt
    if cmp -s /usr/bin/reopt "$static"; then false; fi
    cmp /etc/reopt/agent.toml "$here/agent.toml"
    await is_optimized
}

a_rollback_starts_a_dead_agent_and_restores() {
    systemctl kill --signal=KILL reopt-agent
    systemctl stop reopt-agent
    play rollback.yml
    code_is original "$shop"
    rm /etc/reopt/disabled
    await is_optimized
}

removing_the_deb_restores() {
    dpkg --remove reopt
    nothing_is_left
    dpkg --purge reopt
    [ ! -e /etc/reopt ]
    [ ! -e /var/lib/reopt ]
}

the_playbook_installs_the_rpm_which_optimizes_and_restores() {
    rpm --install "$shell_rpm"
    play install.yml -e "reopt_package=$rpm"
    rpm --verify reopt
    agent_runs "$static"
    cp "$here/agent.toml" /etc/reopt/
    systemctl reload reopt-agent
    await is_optimized
    note_stops
    rpm --upgrade --replacepkgs "$rpm"
    [ "$(cat /run/stops)" = original ]
    await is_optimized
    rpm --erase reopt
    nothing_is_left
    rm -r /etc/reopt
}

attach_takes_the_alias_and_the_name() {
    local unit
    for unit in till shop; do
        "$static" attach --unit $unit --keep --max-pause 2s --max-overhead 100%
        code_is patched "$shop"
        code_is original "$namesake"
        "$static" detach --unit $unit
        code_is original "$shop"
    done
}

the_deb_replaces_a_static_binary() {
    play install.yml -e "reopt_package=$static"
    agent_runs /usr/local/bin/reopt
    cp "$here/agent.toml" /etc/reopt/
    systemctl reload reopt-agent
    await is_optimized
    note_stops
    play install.yml -e "reopt_package=$newer_deb"
    [ "$(sort -u /run/stops)" = original ]
    agent_runs /usr/bin/reopt
    await is_optimized
    dpkg --purge reopt
    nothing_is_left
}

[ "$(cat /proc/1/comm)" = systemd ]
start_services
steps=(
    advice_names_what_debians_kernel_and_apparmor_deny
    the_playbook_installs_the_deb
    a_rollout_optimizes_the_hardened_unit_by_its_alias
    the_unit_restarts_warm
    a_reload_reports_a_mistake_and_a_killed_agent_comes_back
    an_upgrade_restores_once_and_optimizes_again
    a_rollback_starts_a_dead_agent_and_restores
    removing_the_deb_restores
    the_playbook_installs_the_rpm_which_optimizes_and_restores
    attach_takes_the_alias_and_the_name
    the_deb_replaces_a_static_binary
)
for step in "${steps[@]}"; do
    echo "== ${step//_/ } (at $SECONDS s)"
    $step
    [ "$(pid_of shop)" = "$shop" ]
    code_is original "$namesake"
    # Leaving would not have unmapped a cache.
    if grep -E ' r-xp 00000000 00:00 0 *$' "/proc/$namesake/maps"; then false; fi
done
echo "test result: ok. 1 passed; 0 failed; 0 ignored; in $SECONDS s"
