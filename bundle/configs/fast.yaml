# An overlay with fewer windows. Its labels differ from the stock pipeline's: docs/performance.md says by how much.
#   vista3d --config_file configs/fast.yaml - infer_everything --image_file scan.nii.gz
overlap: 0.25
