"""Choosing a layout: `megapack plan`, `megapack tune`, and the choices that training makes."""
