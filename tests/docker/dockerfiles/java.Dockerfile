FROM debian-test:12
ENV HOME=/home/build
WORKDIR $HOME
COPY src/Main.java .
RUN echo $HOME > first && chown -R daemon .
USER daemon
RUN javac -J-XX:-UsePerfData -d classes Main.java && echo $HOME > home
