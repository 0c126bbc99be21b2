#!/usr/bin/env bash
# Make a stand-in for the slim Python image, for a machine that reaches no image registry:
# a minimal Debian 12 with this machine's Python 3.12 in /usr/local.
# Usage, as root: bash docker/stand_in.sh IMAGE SCRATCH_FOLDER
#
# It takes this machine's certificates and package settings, so never publish an image built on it.
set -euo pipefail
image=$1
root=$2/stand-in

fail() { echo "Error: $*" >&2; exit 2; }

command -v debootstrap >/dev/null || fail "the stand-in needs debootstrap: apt-get install debootstrap"

python=${STAND_IN_PYTHON:-}
if [[ -z $python ]]; then
    for each in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python; do python=$each; done
fi
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12) or sys.base_prefix == "/usr")' 2>/dev/null ||
    fail "set STAND_IN_PYTHON to a Python 3.12 that has a folder of its own, as pyenv's and conda's do."
prefix=$("$python" -c 'import sys; print(sys.base_prefix)')

# The libraries are those that the slim image keeps for Python's own modules.
debootstrap --variant=minbase \
    --include=ca-certificates,libbz2-1.0,libexpat1,libffi8,liblzma5,libncursesw6,libreadline8,libsqlite3-0,libssl3 \
    bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$2/debootstrap.log" ||
    fail "debootstrap failed: $(tail -n 5 "$2/debootstrap.log")"
rm -f "$root"/var/cache/apt/archives/*.deb

# No package of this machine's Python comes along, or it could hide a gap in the lock.
tar -C "$prefix" --exclude='site-packages/*' --exclude=lib/python3.12/test -c bin/python3.12 lib |
    tar -C "$root/usr/local" -x
ln -s python3.12 "$root/usr/local/bin/python"
ln -s python3.12 "$root/usr/local/bin/python3"
chroot "$root" ldconfig
chroot "$root" /usr/local/bin/python -m ensurepip --default-pip >/dev/null

cp "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/host-certificates.crt"
index=${PIP_INDEX_URL:-$("$python" -m pip config get global.index-url 2>/dev/null || true)}
printf '[global]\ncert = /etc/host-certificates.crt\ntimeout = 180\n%s\n' "${index:+index-url = $index}" >"$root/etc/pip.conf"

container=$(buildah from scratch)
buildah add --quiet "$container" "$root" / >/dev/null
buildah config --env PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --quiet --rm "$container" "$image" >/dev/null
rm -rf --one-file-system "$root"
