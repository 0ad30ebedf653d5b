<?xml version="1.0" encoding="UTF-8"?>
<!-- The supervisor keeps this output and shows it when the JVM fails, or at log level DEBUG. -->
<Configuration status="ERROR" shutdownHook="disable">
  <Appenders>
    <Console name="out"><PatternLayout pattern="%level %logger{1}: %message%n"/></Console>
  </Appenders>
  <Loggers>
    <!-- Three warnings for each connection, about TCP options that unix sockets lack. -->
    <Logger name="io.netty.bootstrap" level="ERROR"/>
    <Root level="WARN"><AppenderRef ref="out"/></Root>
  </Loggers>
</Configuration>
