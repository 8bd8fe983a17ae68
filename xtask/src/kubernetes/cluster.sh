# shellcheck shell=bash
# Functions for a cluster of one node, in the sandbox that isolate.sh makes. Its programs are in the current folder.

node='node-1'
node_address=10.244.0.1
# With no kube-proxy, the API server itself listens at the address of its service.
api_address=10.96.0.1
workload_image=images.invalid/workload:1
export PATH=$PWD:$PATH KUBECONFIG=$PWD/kubeconfig
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

# Usage: await WHAT COMMAND...
await() {
    local what=$1 deadline=$((SECONDS + 240))
    shift
    until "$@" >logs/await 2>&1; do
        if ((SECONDS > deadline)); then
            echo "Gave up waiting for $what" >&2
            return 1
        fi
        sleep 1
    done
    echo "[$SECONDS s] $what"
}

# Usage: start PROGRAM ARGUMENT...
start() {
    "$@" >>"logs/$1" 2>&1 &
}

prepare_node() {
    local hierarchies kind mount options setting
    mkdir logs
    hostname $node
    # Mounted anew, /sys shows only the sandbox's network and control groups.
    hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output FSTYPE,TARGET,FS-OPTIONS)
    umount --lazy /sys
    mount -t sysfs -o ro none /sys
    if ! grep -q ' /sys/fs/cgroup ' <<<"$hierarchies"; then mount -t tmpfs none /sys/fs/cgroup; fi
    while read -r kind mount options; do
        mkdir -p "$mount"
        mount -t "$kind" -o "$(sed -E 's/,release_agent=[^,]*//' <<<"$options")" none "$mount"
    done <<<"$hierarchies"
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
        mkdir /sys/fs/cgroup/node
        echo $$ >/sys/fs/cgroup/node/cgroup.procs
    fi
    # The kubelet would set these for the whole machine, unless it finds them set.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"${setting//\//.}"
        mount --bind "${setting//\//.}" "/proc/sys/${setting%=*}"
    done
    for mount in /var/lib/containerd /var/lib/kubelet; do
        mkdir -p $mount
        mount -t tmpfs none $mount
    done
    mount --make-rshared /
    ip link set lo up
    ip address add $api_address/32 dev lo
    ip link add pods type bridge
    ip address add $node_address/24 dev pods
    ip link set pods up
}

start_api_server() {
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address $api_address \
        --service-cluster-ip-range 10.96.0.0/24 --tls-cert-file cluster.crt --tls-private-key-file server.key \
        --token-auth-file tokens --authorization-mode RBAC --allow-privileged --service-account-issuer reopt \
        --service-account-key-file server.key --service-account-signing-key-file server.key \
        --kubelet-preferred-address-types InternalIP
    # shellcheck disable=SC2034
    api_server=$!
    await "the API server is ready" kubectl get --raw /readyz
}

start_control_plane() {
    local token
    token=$(openssl rand -hex 16)
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=authority -keyout authority.key -out authority.crt 2>logs/openssl
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes -keyout server.key -out cluster.crt \
        -CA authority.crt -CAkey authority.key -addext "subjectAltName=IP:$api_address" \
        -addext basicConstraints=CA:false 2>logs/openssl
    echo "$token,admin,admin,system:masters" >tokens
    {
        kubectl config set-cluster own --server https://$api_address --certificate-authority authority.crt
        kubectl config set-credentials admin --token "$token"
        kubectl config set-context own --cluster own --user admin
        kubectl config use-context own
    } >logs/kubectl
    start etcd --data-dir /tmp/etcd
    start_api_server
    start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
        --root-ca-file authority.crt --service-account-private-key-file server.key
    start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
}

# Usage: import ARCHIVE NAME
import() {
    ctr --namespace k8s.io images import --base-name "$2" "$1" >>logs/ctr
}

# It has Debian's SQLite and a shell. By default it sleeps, as the first container of each pod must.
import_workload() {
    local root=/tmp/workload
    install -D busybox $root/bin/busybox
    for name in awk sh sleep yes; do ln -s busybox $root/bin/$name; done
    install -d -m 1777 $root/tmp
    { echo /usr/bin/sqlite3 && ldd /usr/bin/sqlite3 | grep -o '/[^ ]*'; } | xargs -I @ install -D @ $root@
    tar -C $root -cf /tmp/layer.tar .
    umoci init --layout /tmp/image
    umoci new --image /tmp/image:1
    umoci raw add-layer --image /tmp/image:1 /tmp/layer.tar
    umoci config --image /tmp/image:1 --config.cmd /bin/sleep --config.cmd 1d
    tar -C /tmp/image -cf /tmp/image.tar .
    import /tmp/image.tar ${workload_image%:*}
}

start_node() {
    mkdir networks
    cat >networks/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "${node_address%.*}.0/24"}}]}
END
    cat >containerd.toml <<END
version = 2
# These would make a folder in /opt, and load a kernel module.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$workload_image"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$PWD/cni", conf_dir = "$PWD/networks" }
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {memory.available: 1Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
syncFrequency: 5s
END
    start containerd --config containerd.toml
    await "containerd is ready" ctr version
    import_workload
    start kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip $node_address
    await "the node is ready" kubectl wait --for condition=Ready --timeout 0 node/$node
}
