# A transcript of each recording in a folder. They are synthetic speech, from Piper's voice en_US-ljspeech-medium,
# which was trained on the LJ Speech data set.
#   hpcbatch run examples/transcribe.yaml
input: recordings
output: runs/transcribe
model: openai/whisper-tiny
task: transcribe
