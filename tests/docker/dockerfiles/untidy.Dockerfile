
# A comment before everything.

  from debian-test:12 as only
run echo one \  
# a comment inside a command
    two \

    three > /joined # a shell comment
	Env	TABBED=1   SPACED=2   
workdir   /app   
Copy   config/app.conf   \
       scripts/setup.sh   ./
RUN echo '# not a comment' > hash && \
	echo "a\
b" > split
COPY . /context
cmd   ["a",   "b"]   
