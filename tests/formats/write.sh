#!/usr/bin/env bash
# Writes one file or folder of each format into the working directory, beside the tiny configs.
set -euo pipefail

mlc-generate --data_dir dataset --nsamp_train 5 --nsamp_val 4
mlc-generate --data_dir mixed_dataset --nsamp_train 4 --nsamp_val 1 --mixture tiny_mixture.json
for model in transformer lstm relational recursive decoder; do
  mlc-train --model_name "mlc_$model" --model_config_file "tiny_$model.json" \
    --train_config_file tiny_train.json --dataset_config_file tiny_data.json \
    --dir_model . --fn_out_model "$model.pt" --max-steps 98 --device cpu
done
mlc-train --task edits --model_name mlc_relational --model_config_file tiny_relational.json \
  --train_config_file train_config_edits.json --set held_out_episodes=1 \
  --dir_model . --fn_out_model edits.pt --max-steps 2 --device cpu
mlc-score validation --validation dataset --models t=transformer.pt l=lstm.pt r=relational.pt \
  word_by_word --out-dir result
mlc-score validation --task edits --episodes 2 --models edits.pt ideal --out-dir edits_result
mlc-train --task add_jump --model_name mlc_lstm --model_config_file tiny_lstm.json \
  --set held_out_episodes=1 --dir_model . --fn_out_model split.pt --max-steps 2 --device cpu
mlc-score validation --task add_jump --episodes 5 --models split.pt induced --out-dir split_result
mlc-inspect --validation dataset --models r=relational.pt --analyses decode attribute --out-dir inspection
mlc-study tiny_study.json --train pairs.csv --test pairs.csv --out-dir study --device cpu
mlc-study tiny_episodes.json --out-dir episodes_study --device cpu
python "$(dirname "$0")/../surface.py" surface.json
find . \( -name '*.png' -o -name '*.pdf' -o -name '.*.lock' -o -name '*.log.jsonl' \) -delete
find . -name '*.state' ! -name lstm.state -delete
find study episodes_study -name net.pt -delete
rm -r episodes_study/report
