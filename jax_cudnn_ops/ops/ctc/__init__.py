"""Speech: connectionist temporal classification, and the transducer."""
