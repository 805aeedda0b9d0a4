"""The caption model interface, ensembles, reranking and the pretrained model."""
