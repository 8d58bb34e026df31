# Sourced by `init`: attaches either the gadgets or the UHCI's devices, and returns once they are enumerated.

attach_gadgets() {
  modprobe dummy_hcd num=3 is_high_speed="$([ "$speed" = high ] && echo 1 || echo 0)"
  modprobe -a usb_f_fs usb_f_ss_lb
  modprobe usbserial vendor=0x0525 product=0xa4a6
  plug_pids=
  for gadget in zero serial board; do
    define_$gadget
    usb-plug $gadget on &
    plug_pids="$plug_pids $!"
  done
  for pid in $plug_pids; do wait "$pid"; done
  wait_for_path /dev/ttyUSB0
}

attach_uhci() {
  modprobe uhci_hcd
  for port in 1 2.1 2.2; do wait_for_path "/sys/bus/usb/devices/1-$port:1.0/ep_02"; done
}

define_board() {
  define_gadget board 0x1209 0x0001
  add_configuration 1 ffs.board
  create_and_mount /guest/run/board -t functionfs board
  # The priority is raised because a real board has its own processor, and never waits for the program under test.
  chroot /guest /usr/bin/env -C "$root/tools/usb_vm" \
    /usr/bin/nice -n -15 "$venv/bin/python" -S -m board /run/board "$speed" &
  wait_for_path /guest/run/board/ep1
}

define_zero() {
  define_gadget zero 0x0525 0xa4a0
  mkdir functions/SourceSink.zero
  # Each packet's byte k is k % 63, which detects more errors than the default of zeros.
  echo 1 >functions/SourceSink.zero/pattern
  add_configuration 1 SourceSink.zero
  add_configuration 2 Loopback.zero
}

define_serial() {
  define_gadget serial 0x0525 0xa4a6
  add_configuration 1 Loopback.serial
}

define_gadget() {
  local name="$1" vendor_id="$2" product_id="$3"
  mkdir -p "/sys/kernel/config/usb_gadget/$name/strings/0x409"
  cd "/sys/kernel/config/usb_gadget/$name"
  echo "$vendor_id" >idVendor
  echo "$product_id" >idProduct
  echo hwctl >strings/0x409/manufacturer
  echo "$name" >strings/0x409/product
  echo "$name-1" >strings/0x409/serialnumber
}

add_configuration() {
  mkdir -p "configs/c.$1" "functions/$2"
  ln -s "functions/$2" "configs/c.$1"
}

wait_for_path() {
  for _ in $(seq 1200); do
    [ ! -e "$1" ] || return 0
    sleep 0.05
  done
  echo "Timed out after 60 s waiting for $1." >&2
  return 1
}
