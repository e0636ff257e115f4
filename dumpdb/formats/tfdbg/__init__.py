"""The dumps of tfdbg, TensorFlow's debugger for sessions: one file per tensor."""
