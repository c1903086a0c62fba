"""CMS Combine datacards: their text, their edits, their templates, and the model they mean."""
