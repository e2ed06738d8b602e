"""One loaded model behind HTTP: our own routes and page, MONAI Label's protocol and the NIM's."""
