#!/usr/bin/env bash
# Builds one libFuzzer target with ASan and UBSan in build-fuzz/, and runs it, by default for ten minutes.
#   fuzz/run.sh READER [SECONDS]
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

reader=${1-}
readers="config|manifest|quantization|reply|request|safetensors|template|tiktoken|tokenizer"
case $reader in
  config) seeds=(tests/data/models/*/*.json) ;;
  manifest) seeds=(tests/data/shards/v1/rankwise-shards.json) ;;
  quantization | reply | request) seeds=() ;;
  safetensors) seeds=(tests/data/shards/*/*.safetensors) ;;
  template) seeds=(tests/data/chat/*.jinja) ;;
  tiktoken) seeds=(tests/data/tokenizers/kimi/tiktoken.model) ;;
  tokenizer) seeds=(tests/data/models/tokenizer.json) ;;
  *) die "usage: $0 $readers [SECONDS]" ;;
esac

apt_install clang-22 libclang-rt-22-dev
sanitizers="-fsanitize=fuzzer-no-link,address,undefined,float-cast-overflow -fno-sanitize-recover=all"
cmake -S . -B build-fuzz -G Ninja -DRANKWISE_CUDA=OFF -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -DHWY_COMPILE_ONLY_STATIC $sanitizers"
cmake --build build-fuzz --target "fuzz_$reader"

corpus=build-fuzz/corpus/$reader
mkdir -p "$corpus"
for seed in "${seeds[@]}"; do cp "$seed" "$corpus/${seed//\//-}"; done
# Each line of a file in fuzz/seeds is a seed.
((${#seeds[@]} > 0)) || split --lines=1 fuzz/seeds/"$reader".* "$corpus/seed-"
# The test tokenizers have every component. Without their large tables they run a hundred times as fast.
[[ $reader != tokenizer ]] || python3 fuzz/shrink_tokenizers.py "$corpus" tests/data/tokenizers/*/tokenizer.json
dictionary=fuzz/json.dict
[[ $reader != template ]] || dictionary=fuzz/jinja.dict
# A variant's config is the "config" key of its case file.
[[ $reader != config ]] || for case in tests/data/variants/*/*.json; do
  python3 -c 'import json, sys; print(json.dumps(json.load(sys.stdin)["config"]))' <"$case" >"$corpus/${case//\//-}"
done
exec "build-fuzz/fuzz/fuzz_$reader" "$corpus" -max_total_time="${2:-600}" -timeout=20 -print_final_stats=1 \
  -dict="$dictionary" -artifact_prefix="build-fuzz/$reader-"
