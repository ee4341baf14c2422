#!/bin/sh
# Unpacks Mesa's AMD and Intel drivers into the given folder, with the shims that let them open a GPU that is not there.
# It needs Debian 12, and changes nothing outside that folder but for the build tools that it names.
set -eu
mkdir -p "$1/lists/partial" "$1/debs"
cd "$1"
folder=$PWD

for tool in pkg-config bison flex; do
  command -v $tool >/dev/null || { echo "This needs: apt-get install pkg-config bison flex libdrm-dev libexpat1-dev zlib1g-dev" >&2; exit 1; }
done

# The backports come from the mirror that this system already uses.
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | head -n 1)
printf '%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s bookworm-backports main\n' \
  deb "$mirror" deb-src "$mirror" >sources.list
backports() {
  apt-get -qq -o Dir::Etc::SourceList="$folder/sources.list" -o Dir::Etc::SourceParts=- \
    -o Dir::State::Lists="$folder/lists" -t bookworm-backports "$@"
}
backports update
(cd debs && backports download mesa-drm-shim mesa-vulkan-drivers libdrm2 libdrm-amdgpu1 libdrm-intel1 libdrm-dev)
for package in debs/*.deb; do dpkg -x "$package" root; done

# Debian does not ship Intel's shim.
archive=$(backports source --print-uris mesa | grep -o "^'[^']*orig.tar..z'" | tr -d "'")
/usr/lib/apt/apt-helper -qq download-file "$archive" "$folder/mesa.tar"
rm -rf source && mkdir source && tar -xf mesa.tar -C source --strip-components 1
python3 -m venv tools && tools/bin/pip install -q 'meson>=1.3' ninja mako pyyaml packaging
PATH="$folder/tools/bin:$PATH"
meson setup source/build source -Dtools=drm-shim,intel -Dgallium-drivers= -Dvulkan-drivers= -Dplatforms= -Dglx=disabled \
  -Degl=disabled -Dopengl=false -Dllvm=disabled -Dbuildtype=plain >meson.log
ninja -C source/build src/intel/tools/libintel_noop_drm_shim.so >ninja.log
cp source/build/src/intel/tools/libintel_noop_drm_shim.so root/usr/lib/*-linux-gnu/
