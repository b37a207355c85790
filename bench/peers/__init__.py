"""The programs that usbrdma is measured against, each with the settings that suit it best."""
