"""The weights, the feature network, its exact rewrites and its GPU kernels."""
