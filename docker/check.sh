#!/usr/bin/env bash
# Build the image with buildah and use it as people do. Needs root, but no Docker engine and no GPU.
# Its images live in a scratch folder under $TMPDIR, which is removed at the end. See docs/docker.md.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "Error: $*" >&2; exit 2; }
step() { echo "== $*"; }

command -v buildah >/dev/null || fail "this needs buildah: apt-get install buildah debootstrap"
[[ $EUID == 0 ]] || fail "this needs root, to act as several users: sudo make docker-check"

scratch=$(mktemp -d -t deepspeech-tf-image-XXXXXX)
chmod 755 "$scratch"
log=$scratch/log
export BUILDAH_ISOLATION=chroot CONTAINERS_STORAGE_CONF=$scratch/storage.conf TMPDIR=$scratch
printf '[storage]\ndriver = "%s"\ngraphroot = "%s"\nrunroot = "%s"\n' \
    "${STORAGE_DRIVER:-overlay}" "$scratch/images" "$scratch/run" >"$CONTAINERS_STORAGE_CONF"
clean_up() {
    buildah rm --all &>/dev/null || true
    umount "$scratch/images/overlay" &>/dev/null || true
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
buildah images >/dev/null || fail "buildah cannot keep images in $scratch. Set another TMPDIR, or STORAGE_DRIVER=vfs."

# exits CODE COMMAND...: run it, with its output in $log.
exits() {
    local wanted=$1 code=0
    "${@:2}" &>"$log" || code=$?
    [[ $code == "$wanted" ]] || { tail -n 40 "$log" >&2; fail "exit code $code, not $wanted, from: ${*:2}"; }
}
said() { grep -F -m 1 -- "$1" "$log" || { tail -n 40 "$log" >&2; fail "the output lacks: $1"; }; }
wrote() { [[ -n $(find "$work/$1" -name "$2" -user 4321) ]] || fail "the user has no $2 in the mounted $1"; }

# vfs copies the whole image for each layer, which would fill the disk.
layers=$([[ ${STORAGE_DRIVER:-} == vfs ]] && echo false || echo true)
build() { buildah build --layers="$layers" --file Dockerfile --build-arg BASE_IMAGE="$1" --tag "$2" "$3"; }

base=${BASE_IMAGE:-$(sed -n 's/^ARG BASE_IMAGE=//p' Dockerfile)}
if [[ $base == stand-in ]]; then
    step "Making a stand-in base"
    bash docker/stand_in.sh "$base" "$scratch"
else
    buildah pull --quiet "$base" >/dev/null || fail "$base cannot be pulled. With no registry, set BASE_IMAGE=stand-in."
fi

step "Building on $base, which downloads several gigabytes"
exits 0 build "$base" deepspeech-tf .
grep '^TensorFlow loads' "$log"
buildah images deepspeech-tf

container=$(buildah from deepspeech-tf)
setting() {
    buildah inspect --type image --format "{{range .OCIv1.Config.$1}}{{.}} {{end}}" deepspeech-tf
}
# `buildah run` leaves out the entry point and the default command.
read -ra entry <<<"$(setting Entrypoint)"
read -ra default <<<"$(setting Cmd)"

work=$scratch/work
install -d -o 4321 -g 4321 "$work"
# What Docker shows a container that has no GPU, whatever this machine has.
mkdir "$scratch/machine" && touch "$scratch/machine/.dockerenv"
chmod -R a+rX "$scratch/machine"
no_gpu=(--volume "$scratch/machine:/machine" --env DEEPSPEECH_TF_SYSROOT=/machine)
bare() { buildah run "${no_gpu[@]}" "$container" -- "${entry[@]}" "$@"; }
as_user() { buildah run "${no_gpu[@]}" --user 4321:4321 --volume "$work:/workspace" "$container" -- "$@"; }
mounted() { as_user "${entry[@]}" "$@"; }
data=/opt/deepspeech-tf/data
training=(--train_files "$data/en/dev.csv" --alphabet_config_path "$data/alphabet.txt" --n_hidden 32 --train_batch_size 16)

step "With no GPU, it stops and prints the run line"
exits 2 bare "${default[@]}"
said "docker run --rm -it --gpus all"
exits 2 mounted train "${training[@]}"
said "docker run --rm -it --gpus all"

step "With nothing mounted, it runs as its own user and warns"
exits 0 bare bash -lc 'test "$(id -u)" = 1000 && touch ~/file && python bin/check_data.py --config data/en/demo.yaml'
said "checkpoints are lost with the container"

step "Any user can run the doctor, train, test and export on the CPU"
exits 0 mounted doctor --device cpu
exits 0 mounted python bin/train.py --device cpu "${training[@]}" --dev_files "$data/en/dev.csv" --epochs 2
said "Training stopped after 2 epochs"
wrote .deepspeech-tf/data/deepspeech/checkpoints report.html
exits 0 mounted bash -c "tail -n +2 $data/en/train.csv | cut -d , -f 3 >text.txt"
exits 0 mounted build_scorer --input_txt text.txt --alphabet_config_path "$data/alphabet.txt" --package demo.scorer
exits 0 mounted evaluate --device cpu --test_files "$data/en/test.csv" --scorer_path demo.scorer --beam_width 8
said WER
wrote .deepspeech-tf/cache/numba '*.nbi'
exits 0 mounted export --export_dir exported
wrote exported output_graph.tflite
wrote exported saved_model.pb

step "The pretrained recipe runs with no network, from a read-only model folder or Hugging Face cache"
cache=$scratch/huggingface/hub/models--tiny--whisper
mkdir -p "$cache/refs" "$cache/snapshots"
revision=$(printf '1%.0s' {1..40})
printf %s "$revision" >"$cache/refs/main"
cp -r tests/encoders/whisper "$cache/snapshots/$revision"
cp -r tests/encoders/w2v-bert "$scratch/encoder"
chmod -R a+rX "$scratch/huggingface" "$scratch/encoder"
offline() {
    unshare --net buildah run "${no_gpu[@]}" --user 4321:4321 --volume "$work:/workspace" \
        --volume "$scratch/encoder:/encoder:ro" --volume "$scratch/huggingface:/home/app/.cache/huggingface:ro" \
        "$container" -- "${entry[@]}" "$@"
}
recipe=(train --device cpu --config pretrained --train_files "$data/en/test.csv" --dev_files "$data/en/dev.csv" --epochs 1)
exits 0 offline "${recipe[@]}" --load_checkpoint_dir /encoder --checkpoint_dir from-folder
wrote .deepspeech-tf/cache/deepspeech-tf encoded
exits 0 offline "${recipe[@]}" --load_checkpoint_dir hf://tiny/whisper --checkpoint_dir from-cache --export_dir phone
exits 0 offline transcribe --checkpoint_dir phone "$data/en/audio/test-000.opus"
said onnxruntime

step "The SIGTERM of docker stop reaches the trainer"
exits 143 as_user bash -c '
    "$@" &
    until grep -qs train_loss stopped/metrics.jsonl || ! kill -0 $!; do sleep 0.2; done
    kill -TERM $! && wait $!' - "${entry[@]}" train --device cpu "${training[@]}" --epochs 300 --checkpoint_dir stopped
said "Stopped by SIGTERM"

context=$scratch/context
cp -r "$(buildah mount "$container")/opt/deepspeech-tf" "$context"
if $layers; then
    step "A change to the source installs no package again"
    echo >>"$context/README.md"
    exits 0 build "$base" edited "$context"
    ! grep -q 'Successfully installed.* tensorflow-2' "$log" || fail "the packages' layer was not cached."
fi

# These two build on the finished image, so that the gigabytes are not downloaded again.
step "The build fails when cuDNN is hidden"
buildah config --user root "$container"
exits 0 buildah run "$container" -- sh -c 'rm /usr/local/lib/python3*/site-packages/nvidia/cudnn/lib/libcudnn.so.9'
buildah commit --quiet --rm "$container" without-cudnn >/dev/null
refused() {
    ! build without-cudnn refused "$context" &>"$log" || fail "the build succeeded."
    said "$1"
}
refused "libcudnn.so.9 does not load"

step "The build fails when cuDNN is of another series"
sed -i 's/^nvidia-cudnn-cu12==.*/nvidia-cudnn-cu12==9.11.0.98/' "$context/docker/requirements.lock"
refused "cuDNN is 9.11.0, not of the 9.10 series"

echo "The image passed every check, on the base $base. None of them used a GPU."
