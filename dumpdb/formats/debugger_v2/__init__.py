"""The dumps of Debugger V2, `tf.debugging.experimental.enable_dump_debug_info`: six files of records."""
