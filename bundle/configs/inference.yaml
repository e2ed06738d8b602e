# The model zoo's pipeline and keys, for MONAI's bundle runner:
#   python -m monai.bundle run --config_file configs/inference.yaml --input_dict "{'image': 'scan.nii.gz'}"

input_dict: null           # image, and optionally label_prompt, points and point_labels
input_dir: null            # or a folder of scans
input_suffix: "*.nii.gz"

bundle_root: ./
output_dir: $str(@bundle_root) + '/eval'
output_postfix: trans
output_ext: .nii.gz
output_dtype: null         # null is uint8, or uint16 where the ids need it
separate_folder: true
resample_spacing: [1.5, 1.5, 1.5]
patch_size: [128, 128, 128]
sw_batch_size: 1           # has no effect

# infer.yaml describes the rest.
trt: true
device: auto
amp: true
cpu_precision: fp32
engine_cache: null
rewrites: {}
model: vista3d_segresnet_d
pipeline: zoo
modality: null
overlap: 0.25
resample_to_spacing: "@resample_spacing"
series: null
hu_offset: 0
check_hu: true
outputs: []
weights_dir: $str(@bundle_root) + '/models'
infer:
  ckpt_name: $@weights_dir + '/model.pt'
  output_path: "@output_dir"
  log_output_file: null
huggingface:
  enabled: true
  repo_id: nvidia/NV-Segment-CT
  checkpoint_file: vista3d_pretrained_model/model.pt
  revision: main

run:
  _target_: scripts.zoo.run
  input_dict: "@input_dict"
  input_dir: "@input_dir"
  input_suffix: "@input_suffix"
  settings:
    amp: "@amp"
    bundle_root: "@bundle_root"
    check_hu: "@check_hu"
    cpu_precision: "@cpu_precision"
    device: "@device"
    engine_cache: "@engine_cache"
    hu_offset: "@hu_offset"
    huggingface: "@huggingface"
    infer: "@infer"
    modality: "@modality"
    model: "@model"
    output_dtype: "@output_dtype"
    output_ext: "@output_ext"
    output_postfix: "@output_postfix"
    outputs: "@outputs"
    overlap: "@overlap"
    patch_size: "@patch_size"
    pipeline: "@pipeline"
    resample_to_spacing: "@resample_to_spacing"
    rewrites: "@rewrites"
    separate_folder: "@separate_folder"
    series: "@series"
    trt: "@trt"
    weights_dir: "@weights_dir"
