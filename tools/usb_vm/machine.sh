# Sourced by `run`: `run_guest JOB` boots QEMU, relays the command's output, and exits with its status.
boot_timeout_s=180
# This command prefix kills a child process when this script exits, even by SIGKILL.
kill_with_parent=(setpriv --pdeathsig KILL)

run_guest() {
  exchange_directory=$(mktemp -d --tmpdir usb_vm.XXXXXX)
  trap clean_up EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM
  touch "$exchange_directory"/{stdout,stderr,console}
  cp -r "$script_directory/guest" "$exchange_directory/initramfs"
  echo "$1" >"$exchange_directory/initramfs/job"
  create_cpio_archive "$exchange_directory/initramfs" |
    cat "$image_directory/base.cpio" - >"$exchange_directory/initramfs.cpio"

  start_qemu
  local tail_command=("${kill_with_parent[@]}" tail --bytes +1 --follow --sleep-interval 0.05 --pid "$qemu_pid")
  "${tail_command[@]}" "$exchange_directory/stdout" &
  relay_pids=($!)
  "${tail_command[@]}" "$exchange_directory/stderr" >&2 &
  relay_pids+=($!)
  wait_for_guest
  [ -s "$exchange_directory/status" ] || exit_with_console_log "the guest stopped before the command finished."
  exit "$(cat "$exchange_directory/status")"
}

start_qemu() {
  local qemu_options=(
    -accel tcg -cpu max -m 2G -nodefaults -nic none -display none -no-reboot -serial stdio
    -kernel "$image_directory/vmlinux" -initrd "$exchange_directory/initramfs.cpio"
    -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check init_on_alloc=0"
  )
  add_9p_share host / readonly=on
  add_9p_share workdir "$working_directory" readonly=off
  add_9p_share exchange "$exchange_directory" readonly=off
  [ "$device_set" != uhci ] || add_uhci
  "${kill_with_parent[@]}" qemu-system-x86_64 "${qemu_options[@]}" </dev/null >>"$exchange_directory/console" 2>&1 &
  qemu_pid=$!
}

add_9p_share() {
  local tag=$1 path=${2//,/,,} access=$3
  qemu_options+=(
    -fsdev "local,id=$tag,path=$path,$access,security_model=none,multidevs=remap"
    -device "virtio-9p-pci,fsdev=$tag,mount_tag=$tag"
  )
}

add_uhci() {
  # One instruction is one nanosecond, and idle time is skipped. A UHCI has only two ports, hence the hub.
  qemu_options+=(-icount "shift=0,sleep=off" -device "piix3-usb-uhci,id=uhci" -device "usb-hub,bus=uhci.0,port=2")
  local port device_number=0
  for port in 1 2.1 2.2; do
    local name=ftdi-$((++device_number))
    qemu_options+=(
      -chardev "null,id=$name"
      -device "usb-serial,bus=uhci.0,port=$port,chardev=$name,serial=$name,always-plugged=on"
    )
  done
}

wait_for_guest() {
  local pid deadline=$((SECONDS + boot_timeout_s))
  while is_running "$qemu_pid"; do
    [ -e "$exchange_directory/booted" ] || ((SECONDS < deadline)) ||
      exit_with_console_log "the guest did not boot within $boot_timeout_s s."
    # A relay exits early when its reader closes the pipe, as in `run ... | head`.
    for pid in "${relay_pids[@]}"; do is_running "$pid" || wait "$pid" || exit; done
    sleep 0.1
  done
  for pid in "${relay_pids[@]}"; do wait "$pid" || exit; done
}

is_running() {
  kill -0 "$1" 2>/dev/null
}

exit_with_console_log() {
  exit_with_error "$1 Its console log ends with:"$'\n'"$(tail -n 40 "$exchange_directory/console" | tr -d '\r')"
}

clean_up() {
  local pid
  for pid in $(jobs -pr); do kill "$pid" 2>/dev/null || true; done
  wait
  rm -rf "$exchange_directory"
}
