"""File formats behind one Source and Sink interface. They know nothing of pooling."""
