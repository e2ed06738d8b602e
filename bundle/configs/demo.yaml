# The demo's small model. These keys override any others when the command has no verb.
model: vista3d_demo
pipeline: research
modality: null
class_table: configs/demo_classes.json
patch_size: [64, 64, 64]
overlap: 0.25
resample_to_spacing: [1.5, 1.5, 1.5]
