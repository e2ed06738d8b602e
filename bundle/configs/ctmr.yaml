# An overlay for the CT+MR model, on infer.yaml or inference.yaml. Its weights have a non-commercial licence.
#   vista3d segment mr.nii.gz --config configs/ctmr.yaml --set modality=MRI_BODY
# modality is required: CT_BODY, MRI_BODY or MRI_BRAIN.
pipeline: ctmr
patch_size: [192, 192, 128]
overlap: 0.25
infer#ckpt_name: $@weights_dir + '/model_ctmr.pt'
huggingface#repo_id: nvidia/NV-Segment-CTMR
huggingface#checkpoint_file: vista3d_pretrained_model/model.pt
