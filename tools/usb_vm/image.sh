# Sourced by `run`: `prepare_image` builds a kernel and a base initramfs from Debian packages, in $image_directory.
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/hwctl/usb_vm
image_directory=$cache_directory/image-$(cksum <"${BASH_SOURCE[0]}" | cut -d ' ' -f 1)
kernel_modules=(virtio_pci 9pnet_virtio 9p overlay dummy_hcd usb_f_fs usb_f_ss_lb usbserial uhci_hcd)

prepare_image() {
  [ ! -d "$image_directory" ] || return 0
  mkdir -p "$cache_directory"
  (
    flock 9
    [ ! -d "$image_directory" ] || exit 0
    echo "Building the guest's image in $cache_directory ..." >&2
    trap 'exit_with_error "the image could not be built."' ERR
    set -o errtrace
    rm -rf "$cache_directory/build"
    mkdir -p "$cache_directory/build/image"
    cd "$cache_directory/build"
    unpack_packages
    extract_kernel >image/vmlinux
    pack_initramfs >image/base.cpio
    # The rename is the last step, so that an interrupted build never appears to be complete.
    mv image "$image_directory"
    rm -rf "$cache_directory/build"
  ) 9>"$cache_directory/lock"
}

unpack_packages() {
  local kernel_package package
  kernel_package=$(apt-cache depends linux-image-amd64 2>/dev/null | awk '/Depends: linux-image/ { print $2 }' || true)
  [ -n "$kernel_package" ] ||
    exit_with_error "apt cannot find Debian's linux-image-amd64. Run: apt-get update"
  apt-get download "$kernel_package" busybox-static udev >download.log 2>&1 ||
    exit_with_error \
      "$(tail -n 5 download.log)"$'\n'"The download failed. If the package lists are old, run: apt-get update"
  for package in *.deb; do dpkg-deb --extract "$package" packages; done
}

# The kernel is decompressed here, because self-decompression under emulation would add seconds to every boot.
extract_kernel() {
  local compressed_kernels=(packages/boot/vmlinuz-*) setup_sectors offset length
  # The fields are those of the x86 boot protocol; the payload ends with 4 bytes that are not xz.
  read -r setup_sectors < <(od -An -tu1 -j 0x1f1 -N 1 "${compressed_kernels[0]}")
  read -r offset length < <(od -An -tu4 -j 0x248 -N 8 "${compressed_kernels[0]}")
  dd if="${compressed_kernels[0]}" iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$(((setup_sectors + 1) * 512 + offset)) count=$((length - 4)) | xz --decompress
}

pack_initramfs() {
  local PATH=$PATH:/usr/sbin:/sbin kernel_version file
  kernel_version=$(ls packages/lib/modules)
  install -D -t base/bin packages/bin/{busybox,udevadm}
  depmod --basedir packages "$kernel_version"
  modprobe --dirname packages --set-version "$kernel_version" --config /dev/null --show-depends \
    --all "${kernel_modules[@]}" |
    awk '$1 == "insmod" { sub(".*/packages/", ""); print $1 }' | sort -u |
    while read -r file; do install -D "packages/$file" "base/$file"; done
  cp "packages/lib/modules/$kernel_version"/modules.{order,builtin,builtin.modinfo} \
    "base/lib/modules/$kernel_version"
  depmod --basedir base "$kernel_version"
  create_cpio_archive base
}

create_cpio_archive() {
  (cd "$1" && find . | cpio --create --format newc --owner 0:0 --quiet)
}
