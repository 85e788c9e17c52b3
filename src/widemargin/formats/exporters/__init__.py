"""Conversion of models to and from ONNX, LIBSVM and scikit-learn."""
