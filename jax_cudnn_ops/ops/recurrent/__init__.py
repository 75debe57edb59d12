"""LSTM, GRU and plain recurrent networks."""
