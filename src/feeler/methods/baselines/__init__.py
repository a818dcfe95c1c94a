"""The single-phase baselines: blind, nominal, oracle, history and LSTM."""
