"""Why a model predicts what it does, feature by feature."""
