"""Finds which tensor of one side stands for which of the other. Nothing here makes a finding."""
