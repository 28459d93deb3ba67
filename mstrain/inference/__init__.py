"""Using a trained run: loading, evaluating, predicting and exporting."""
