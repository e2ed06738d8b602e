# Every key is also an option: --set trt=false, --set infer#output_path=DIR.
# "@key" stands for another key's value. Text that starts with $ is an expression of literals, references, joined
# paths and dtype names. Any other Python runs only with --set trust_config=true.

trt: true                  # A TensorRT engine runs a part. Where this file is not named, the default is auto
device: auto               # auto, cpu, cuda or cuda:N
amp: true                  # FP16 on CUDA
cpu_precision: fp32        # or bf16
engine_cache: null         # a folder for the engines; null is the user's cache
rewrites: {}               # speed-ups to switch off, such as {paired: false}

model: vista3d_segresnet_d
input_channels: 1
pipeline: research         # research, zoo or ctmr
modality: null             # for ctmr.yaml
class_table: null          # a file of names and ids, for fine-tuned weights
patch_size: [128, 128, 128]
overlap: 0.625
resample_to_spacing: [1.5, 1.5, 1.5]

bundle_root: ./models
weights_dir: "@bundle_root"
infer:
  ckpt_name: $@weights_dir + '/model.pt'
  output_path: $@bundle_root + '/prediction'
  log_output_file: $@bundle_root + '/inference.log'
huggingface:               # where a missing model.pt comes from
  enabled: true
  repo_id: nvidia/NV-Segment-CT
  checkpoint_file: vista3d_pretrained_model/model.pt
  revision: main

series: null               # which series of a DICOM folder
hu_offset: 0               # added to every value of a CT, such as -1024 where the rescale intercept was lost
check_hu: true             # refuse a CT whose histogram does not look like Hounsfield units
check_labels: true         # refuse given labels that were made from another scan
outputs: []                # beside the label map, such as masks, statistics, preview, report
clean: false               # remove small islands from the organs
output_postfix: seg
output_ext: .nii.gz
output_dtype: null         # null is uint8, or uint16 where the ids need it
separate_folder: true

# As it stands, this list runs through our own, faster code. Edit it, and it runs through MONAI.
image_key: image
transforms_infer:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: "@image_key", image_only: true}
    - {_target_: EnsureChannelFirstd, keys: "@image_key"}
    - _target_: ScaleIntensityRanged
      keys: "@image_key"
      a_min: -963.8247715525971
      a_max: 1053.678477684517
      b_min: 0.0
      b_max: 1.0
      clip: true
    - {_target_: Orientationd, keys: "@image_key", axcodes: RAS}
    - {_target_: Spacingd, keys: "@image_key", pixdim: "@resample_to_spacing", mode: bilinear, align_corners: true}
    - {_target_: CastToTyped, keys: "@image_key", dtype: $torch.float32}
