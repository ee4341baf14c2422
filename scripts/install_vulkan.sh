#!/bin/sh
# Where Linux has no Vulkan driver, installs the loader and Mesa's drivers, which include the software one.
set -eu
[ "$(uname)" = Linux ] || exit 0

has_driver() {
  [ -n "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] && return
  for manifest in /etc/vulkan/icd.d/*.json /usr/share/vulkan/icd.d/*.json /usr/local/share/vulkan/icd.d/*.json; do
    [ -e "$manifest" ] && return
  done
  return 1
}
PATH="$PATH:/sbin" ldconfig -p | grep -q 'libvulkan\.so\.1' && has_driver && exit 0

install='apt-get update -qq && apt-get install -y -qq --no-install-recommends libvulkan1 mesa-vulkan-drivers'
if ! command -v apt-get >/dev/null; then
  echo "No Vulkan driver was found. Install your distribution's Vulkan loader and Mesa's Vulkan drivers." >&2
  exit 1
elif [ "$(id -u)" = 0 ]; then
  sh -c "$install"
elif sudo -n true 2>/dev/null; then
  sudo sh -c "$install"
else
  printf "No Vulkan driver was found. Run this, and then make again:\n  sudo sh -c '%s'\n" "$install" >&2
  exit 1
fi
