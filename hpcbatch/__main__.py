from hpcbatch.cli import main

main()
