"""What an instance keeps from call to call: `tl.State` and `carry=` share this one store."""
