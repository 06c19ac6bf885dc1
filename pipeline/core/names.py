"""What a result calls its own variables and dimensions. An input's labels must keep clear of them."""

MODE, GROUP, STATE = "mode", "regression_group", "state"
OVER_MODES = ("explained_variance", "explained_variance_ratio", "singular_values", "error_estimate", "residual")
STATISTICS = ("feature_mean", "feature_std", "feature_scale", "feature_weight")
OVER_FEATURES = ("components", *STATISTICS)
RESERVED = (MODE, GROUP, STATE, "scores", "total_variance", "mode_shift", *OVER_MODES, *OVER_FEATURES)
