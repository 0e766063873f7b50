"""The graph pass, and its two ways into `torch.compile`. It works on the graphs that Dynamo captures."""
