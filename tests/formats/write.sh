#!/usr/bin/env bash
# Writes one file or folder of each format into the working directory, beside the tiny configs.
set -euo pipefail

mlc-generate --data_dir dataset --nsamp_train 5 --nsamp_val 4
mlc-generate --data_dir mixed_dataset --nsamp_train 4 --nsamp_val 1 --mixture tiny_mixture.json
for model in transformer lstm relational; do
  mlc-train --model_name "mlc_$model" --model_config_file "tiny_$model.json" \
    --train_config_file tiny_train.json --dataset_config_file tiny_data.json \
    --dir_model . --fn_out_model "$model.pt" --max-steps 98 --device cpu
done
mlc-score validation --validation dataset --models t=transformer.pt l=lstm.pt r=relational.pt \
  word_by_word --out-dir result
mlc-inspect --validation dataset --models r=relational.pt --analyses decode attribute --out-dir inspection
mlc-study tiny_study.json --train pairs.csv --test pairs.csv --out-dir study --device cpu
find . \( -name '*.png' -o -name '*.pdf' -o -name '.*.lock' -o -name '*.log.jsonl' \) -delete
rm transformer.state relational.state study/runs/own/plain/seed_0/net.*
