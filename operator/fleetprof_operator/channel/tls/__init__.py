"""The certificate that the operator serves, and the CAs that agents are told to trust."""
