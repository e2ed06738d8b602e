# An overlay with fewer windows. Its labels differ a little from the stock pipeline's.
#   vista3d --config_file configs/fast.yaml - infer_everything --image_file scan.nii.gz
overlap: 0.25
