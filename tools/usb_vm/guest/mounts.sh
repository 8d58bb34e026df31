# Sourced by `init`: builds the command's root file system under /guest.

mount_kernel_filesystems() {
  mkdir -p /proc /sys /dev
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t devtmpfs devtmpfs /dev
  create_and_mount /dev/pts -t devpts devpts
  create_and_mount /dev/shm -t tmpfs shm
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  modprobe -a virtio_pci 9pnet_virtio 9p overlay configfs
  mount -t configfs configfs /sys/kernel/config
  mount -t cgroup2 cgroup /sys/fs/cgroup
}

mount_host_filesystems() {
  mount_9p_share exchange /exchange cache=none
  mount_9p_share host /host ro,cache=loose
  create_and_mount /guest --bind /host
  for path in /proc /sys /dev; do mount --rbind $path /guest$path; done
  mount -t tmpfs run /guest/run
  mkdir -m 1777 /guest/run/tmp /guest/run/usb_vm
  cp /bin/usb-plug /guest/run/usb_vm

  # An overlay keeps the host's /tmp readable, and discards writes to it when the guest stops.
  create_and_mount /scratch -t tmpfs scratch
  mkdir -m 1777 /scratch/upper /scratch/work
  mount -t overlay -o lowerdir=/host/tmp,upperdir=/scratch/upper,workdir=/scratch/work tmp /guest/tmp
  create_and_mount "/guest$root" --bind "/host$root"

  # Writes to the working directory must reach the host immediately, so it is not cached. Imports are very slow
  # without caching, so a venv inside it is bind-mounted from the cached read-only share.
  mount_9p_share workdir "/guest$working_directory" cache=mmap
  case $venv in "$working_directory"/*) [ -L "/host$venv" ] || mount --bind "/host$venv" "/guest$venv" ;; esac
}

mount_9p_share() {
  create_and_mount "$2" -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1"
}

create_and_mount() {
  local target="$1"
  shift
  mkdir -p "$target"
  mount "$@" "$target"
}
