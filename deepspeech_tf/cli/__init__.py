"""The commands. Each imports TensorFlow only after its options have been checked."""
