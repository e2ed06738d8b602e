# An overlay with fewer windows. Its labels differ from the stock pipeline's: docs/performance.md says by how much.
#   vista3d segment ct.nii.gz --fast
overlap: 0.25
