#!/busybox sh
# shellcheck shell=dash
# The guest's first process. Any failure here ends it, which panics the kernel and so fails the run.
set -eu

if [ "${1-}" = tests ]; then
    # The second serial port carries the tests' output, apart from the kernel's.
    exec </dev/null >/dev/ttyS1 2>&1
    # The kernel patches its scheduler when the first perf event comes and the last one goes. An emulated processor
    # can then run the patch's passing breakpoint too late, which panics the guest. So one event stays open throughout.
    perf stat --event task-clock --output /dev/null sleep infinity &
    status=0
    export REOPT_STORE=
    /bin/sh /.vm/tests.sh || status=$?
    echo "reopt-vm: the tests exited with status $status"
    # Changing a setting waits until the port has sent everything.
    /.vm/busybox stty -F /dev/ttyS1 sane
    exec /.vm/busybox poweroff -f
fi

/busybox mkdir -p /bin /host /changes /new /proc
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
depmod
for module in virtio_pci virtiofs overlay veth; do
    # A module with no file is built in.
    if grep -q "$module\.ko" /lib/modules/*/modules.dep; then
        modprobe "$module"
    fi
done

mount -t virtiofs -o ro host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t tmpfs tmpfs /new/run
mount -t devtmpfs devtmpfs /new/dev
mkdir -p /new/dev/pts /new/dev/shm /new/.vm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
ip link set lo up

cp /busybox /init /first.sh /tests.sh /new/.vm
exec switch_root /new /bin/sh /.vm/first.sh
