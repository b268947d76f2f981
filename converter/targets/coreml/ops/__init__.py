"""How each family of ONNX ops is spelt in MIL, the language of ML Programs."""
